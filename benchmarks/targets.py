"""The ratios that the package is tuned toward."""

# The name, the group and its measurement, a contender, what it is divided by, and the most that the ratio may be.
TARGETS = [
    ("Per batch ÷ bare, indexed", "overhead", "per batch, indexed", "patched, stateful", "bare", 1.0),
    ("Per batch ÷ bare, datasets", "overhead", "per batch, datasets stream", "patched, stateful", "bare", 1.10),
    ("Dispatch of 32 KB ÷ stock", "ranks", "dispatch per step, 32 KB", "patched", "stock", 0.33),
    ("Dispatch of 19 MB ÷ stock", "ranks", "dispatch per step, 19 MB", "patched", "stock", 0.25),
    ("Skip to 90% ÷ to 0.1%", "resume", "skip, 10 M shuffled", "patched, to 90.0%", "patched, to 0.1%", 1.2),
    ("Skip to 90% ÷ stock", "resume", "skip, 10 M shuffled", "patched, to 90.0%", "stock, to 90.0%", 0.4),
    ("Stream, late ÷ early", "resume", "resume of a stream", "patched, batch 100000", "patched, batch 100", 1.5),
    ("10 ms step, with ÷ without agreement", "ranks", "10 ms step", "agreement", "no agreement", 1.02),
    *(
        (f"Wait for {data}, {world} ranks ÷ stock", "stalls", f"{data}, {world} ranks", "patched", "stock", 0.1)
        for data in ("32 KB", "19 MB", "tokenizing", "Trainer")
        for world in (2, 4, 8)
    ),
    *(
        (f"{change}, {workers} workers ÷ fresh", "resize", f"{change}, {workers} workers", "resized", "fresh", 1.25)
        for change in ("2 to 4 ranks", "4 to 2 ranks")
        for workers in (0, 2)
    ),
]
LIBRARY_TARGET = 1.05


def _ratio(rows, name, base):
    return rows[name]["ratio"]["median"] if base == next(iter(rows)) else rows[name]["median"] / rows[base]["median"]


def judged(report):
    """Each target whose group has run, with its result."""
    libraries = [
        (f"{title} ÷ native", "libraries", title, "prepared", "native", LIBRARY_TARGET)
        for title in report.get("libraries", ())
    ]
    return {
        title: {"result": _ratio(report[group][measurement], name, base), "target": most}
        for title, group, measurement, name, base, most in TARGETS + libraries
        if group in report
    }
