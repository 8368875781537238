"""`python -m benchmarks [SECTION...]` prints a table of measurements and their targets."""

import argparse
import os
import sys
from pathlib import Path
from pkgutil import resolve_name

# Each function takes the shared directory and yields rows.
DEFAULT_SECTIONS = {
    "live": "service:measure_live_load",
    "variants": "service:measure_load_variants",
    "capacity": "capacity:measure_capacity",
    "memory": "memory:measure_memory",
    "commands": "commands:measure_commands",
    "library": "library:measure_library",
    "speaker": "speaker:measure_speaker",
    "confidence": "confidence:measure_confidence",
    "readers": "readers:measure_readers",
    "bridge": "bridge:measure_bridge",
}
ALL_SECTIONS = DEFAULT_SECTIONS | {
    "soak": "memory:measure_memory_growth",
    "multiple_accounts": "multiple_accounts:measure_multiple_accounts",
    "cold_start": "cold_start:measure_cold_start",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(ALL_SECTIONS))
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="corpus and tools")
    arguments = parser.parse_args()
    if unknown_sections := set(arguments.sections) - ALL_SECTIONS.keys():
        parser.error(f"unknown section {min(unknown_sections)}")
    if not (arguments.shared / "corpus").is_dir():
        parser.error(f"--shared {arguments.shared} has no directory corpus")
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    print("| Path | Measured | Target |\n|---|---|---|")
    for section in arguments.sections or DEFAULT_SECTIONS:
        measure_section = resolve_name(f"benchmarks.{ALL_SECTIONS[section]}")
        for row in measure_section(arguments.shared.resolve()):
            print("|", " | ".join(row), "|", flush=True)


main()
