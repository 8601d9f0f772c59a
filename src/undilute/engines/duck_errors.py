"""DuckDB's errors in our words."""

import errno
import os
import re
import tempfile

import duckdb


def message(error: Exception) -> str:
    said = re.sub(r"^[A-Za-z ]+ Error: ", "", str(error))
    if os.strerror(errno.ENOSPC) in said or "max_temp_directory_size" in said:
        return (
            f"The disk that holds {tempfile.gettempdir()} is full. Free some space, "
            "or point TMPDIR at a larger disk."
        )
    if isinstance(error, duckdb.OutOfMemoryException):
        return "DuckDB ran out of memory. Give it more with `memory` (--memory), or use fewer `threads`."
    if sniffed := re.match(r'Error when sniffing file "(.*)"', said):
        return f"{sniffed[1]} has no consistent rows. Save it again as CSV."
    if "CSV Parser state machine" in said:
        return "The CSV leaves a quote open. Save it again as CSV."
    if large := re.search(r'maximum_object_size.* file "(.*)"', said):
        return f"{large[1]} holds a JSON object of over 16 MB. Write one row to each line."
    if "CSV Error on Line" in said:
        return _of_csv(said)
    # What it advises trying are its own options, which a spec lacks.
    return re.split(r"\n\s*\n|\nLINE |\n\s*Candidate|[\s,]+[Tt]ry \w|\s+If you are trying", said)[0].strip()[
        :600
    ]


def _of_csv(said: str) -> str:
    """DuckDB's report of a bad row, without its advice to skip such rows."""
    line = re.search(r"CSV Error on Line: (\d+)", said)
    file = re.search(r"^\s*file = (.*)$", said, re.MULTILINE)
    place = f"{file[1] + ', ' if file else ''}line {line[1] if line else '?'}"
    if "unicode" in said:
        return f'{place} is not UTF-8. Save the file as UTF-8, or give its `encoding`, like "windows-1252".'
    details = said.split("Possible ")[0].strip().splitlines()[1:]
    details = [one for one in details if one.removeprefix("Original Line:").strip()]
    return f"{place} does not parse. {' '.join(detail[:200] for detail in details[:1] + details[1:][-1:])}"
