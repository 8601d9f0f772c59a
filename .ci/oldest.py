"""Print the oldest series of each library that pyproject.toml allows, for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
engines = "pandas", "polars", "postgres", "spark", "clickhouse", "trino"
for requirement in [*project["dependencies"], *(one for name in engines for one in extras[name])]:
    print(re.sub(r">=([\d.]+).*", r"==\1.*", requirement))
