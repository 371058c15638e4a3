#!/usr/bin/env python3
"""Shows that the emulated tests can fail: puts faults into a copy of the library, and runs a case against each.

    test/emulator/mutate.py [OPERATOR...] [-DCMAKE_SETTING=VALUE...]

mutations.csv has a row for each fault: `remove` is a call that is dropped or a condition that is made true, and is the
first such text past `after` in `file`. All of an operator's faults are compiled into one program, where a variable of
the environment picks one. That program holds the operator for one type alone.
"""

import csv
import functools
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "build" / "mutants"
SEEDS = (2, 1, 0)
SWITCH = """
inline bool mutated(int number) {
  static const int chosen = atoi(getenv("TILEWELD_MUTATION"));
  return number == chosen;
}
"""


@dataclass(frozen=True)
class Mutation:
    number: int
    operator: str
    type: str
    kind: str
    file: str
    after: str
    remove: str
    case: str

    def apply(self, source: str) -> str:
        start = source.find(self.remove, source.find(self.after)) if self.after in source else -1
        if start < 0:
            sys.exit(f"{self.file} has no `{self.remove}` past `{self.after}`: update mutations.csv")
        switch = f"mutated({self.number})"
        mutant = f"({switch} || ({self.remove}))" if self.kind == "bounds" else f"({switch} ? void() : {self.remove})"
        return source[:start] + mutant + source[start + len(self.remove) :]


def mutated_tree(mutations: list[Mutation]) -> dict[Path, str]:
    """The project's sources with the faults in them, and without the instances and cases that no fault needs."""
    patterns = ("*.md", "*.txt", "*.csv", "*.cmake", "*.sh", "*.ld", "*.cu", "*.cuh", "*.cpp", "*.hpp")
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard", *patterns], cwd=ROOT, text=True)
    tree = {Path(name): (ROOT / name).read_text() for name in listed.splitlines()}
    tree[Path("test/emulator/tileweld/arch/target.cuh")] += SWITCH
    for each in mutations:
        path = Path("include/tileweld", each.file)
        tree[path] = each.apply(tree[path])
    instances = Path("cmake/instances.cmake")
    needed = sorted({f"list(APPEND {each.operator}_types {each.type})\n" for each in mutations})
    tree[instances] = "".join(needed) + tree[instances].replace("LISTS element_types", "LISTS ${operator}_types")
    for path, text in list(tree.items()):
        own = [each for each in mutations if path.parent == Path("test", each.operator)]
        if own and "TEST_CASE" in text and not any(each.case.split(" - ")[0] in text for each in own):
            del tree[path]
    return tree


def build(tree: dict[Path, str], operators: list[str], settings: list[str]) -> None:
    for stale in (COPY / "test").rglob("*.*"):
        if stale.relative_to(COPY) not in tree:
            stale.unlink()
    for path, text in tree.items():
        if not (COPY / path).exists() or (COPY / path).read_text() != text:
            (COPY / path).parent.mkdir(parents=True, exist_ok=True)
            (COPY / path).write_text(text)
    # The cases of the other types stay in the program, and are never run.
    linking = "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--unresolved-symbols=ignore-all"
    configure = ["cmake", "-B", "build", "-DCMAKE_BUILD_TYPE=Release", "-DTILEWELD_BUILD_TESTS=ON", linking, *settings]
    subprocess.run(configure, cwd=COPY, check=True, stdout=subprocess.DEVNULL)
    targets = [f"emulated_{operator}" for operator in operators]
    subprocess.run(["cmake", "--build", "build", "--target", *targets], cwd=COPY, check=True, stdout=sys.stderr)


@functools.cache
def failure(operator: str, case: str, seed: int, number: int) -> str | None:
    """The first complaint about the case under one fault, or under none for 0."""
    command = [COPY / f"build/bin/emulated_{operator}", case.replace(",", "\\,"), "--abort", "--seed", str(seed)]
    environment = os.environ | {"TILEWELD_MUTATION": str(number), "TILEWELD_CASES": str(ROOT / "test/cases")}
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=False).stdout
    if " 0 failed on " in output:
        return None
    if not output.startswith("FAILED"):
        sys.exit(f"{operator} has no case `{case}`: update mutations.csv")
    complaint = re.search(r"emulator: .*|runtime error: .*|AddressSanitizer: \S+|(?<=FAILED:\n  ).*", output)
    return complaint.group() if complaint else output


def is_caught(each: Mutation) -> bool:
    print(f"{each.kind:8}{each.file}: {each.remove}")
    for seed in SEEDS:
        if complaint := failure(each.operator, each.case, seed, 0):
            sys.exit(f"`{each.case}` fails without a fault, under seed {seed}: {complaint}")
        if complaint := failure(each.operator, each.case, seed, each.number):
            print(f"{'':8}caught under seed {seed}: {complaint}", flush=True)
            return True
    print(f"{'':8}SURVIVED", flush=True)
    return False


def main() -> None:
    settings = [argument for argument in sys.argv[1:] if argument.startswith("-")]
    wanted = set(sys.argv[1:]) - set(settings)
    with Path(__file__).with_name("mutations.csv").open() as table:
        mutations = [Mutation(number, **row) for number, row in enumerate(csv.DictReader(table), start=1)]
    if unknown := wanted - {each.operator for each in mutations}:
        sys.exit(f"mutations.csv has no operator {unknown.pop()}")
    tree = mutated_tree(mutations)
    mutations = [each for each in mutations if not wanted or each.operator in wanted]
    build(tree, sorted({each.operator for each in mutations}), settings)
    caught = sum(map(is_caught, mutations))
    print(f"{caught} of {len(mutations)} faults were caught")
    sys.exit(caught < len(mutations))


if __name__ == "__main__":
    main()
