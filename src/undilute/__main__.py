from undilute.cli import main

main()
