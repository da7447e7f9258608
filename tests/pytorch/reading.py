"""What tests read off a trace, and off their own source."""

from pathlib import Path

from bench.accuracy.harness import records, report


def first_finding(trace):
    return report("explain", trace)["findings"][0]


def line_of(file, marker):
    """FILE:NUMBER of the first line that ends in `marker`."""
    lines = Path(file).read_text().splitlines()
    return f"{file}:{next(n for n, line in enumerate(lines, 1) if line.endswith(marker))}"


def classes_by_site(trace):
    """The classes of the operations at each site."""
    found = {}
    for record in records(trace, "scope_begin"):
        if (scope := record["scope_begin"])["kind"] == "SCOPE_KIND_OPERATION":
            name = scope["operation_class"].removeprefix("OPERATION_CLASS_")
            found.setdefault(record["site"], set()).add(name)
    return found
