"""Plants one fault in each of many copies of the programs in pipelines/. Each seed gives other faults.

    python benches/plant_faults.py FOLDER --seed 7

A program's docstring gives its number of ranks. `# SYNC COUNT [twice] [ranks R...]` marks a statement that
communicates, how often it runs, whether it may be repeated and who runs it. FOLDER gets the programs, and cases.json
has the rank and the lines that a report must name.
"""

import argparse
import json
import random
import re
import textwrap
from pathlib import Path

MARK = re.compile(r" *# SYNC (\d+)( twice)?(?: ranks ([\d ]+))?")
#: What runs before the statement, and the condition that is true once on one rank.
CONDITIONS = [
    ("size = next(sizes, 1)\n", "size < 1"),
    ("is_empty = False\nif not next(sizes, 1):  # CAUSE\n    is_empty = True\n", "is_empty"),
    ("notes['size'] = next(sizes, 1)\n", "notes['size'] == 0"),
]
SKIPS = [
    "if not ({condition}):  # CAUSE\n    {statement}\n",
    "if {condition}:  # CAUSE\n    notes['skipped'] = True\nelse:\n    {statement}\n",
    "for _ in range(0 if {condition} else 1):  # CAUSE\n    {statement}\n",
    "{condition} or {statement}  # CAUSE\n",
]
REPEAT = "{statement}\nif {condition}:  # CAUSE\n    {statement}\n"
HARMLESS = "if next(delays, 0):  # DECOY\n    print('late')\n"


def plant(source, dice):
    ranks, lines = int(re.findall(r"ranks: (\d+)", source)[0]), source.splitlines(keepends=True)
    index, mark = dice.choice([(index, mark) for index, line in enumerate(lines) if (mark := MARK.search(line))])
    culprit = int(dice.choice(mark[3].split() if mark[3] else range(ranks)))
    turn = dice.randrange(max(2, int(mark[1]) // 3), int(mark[1]))
    statement, (before, condition) = lines[index][: mark.start()], dice.choice(CONDITIONS)
    fault = dice.choice(SKIPS + [REPEAT] * 2 * bool(mark[2])).format(condition=condition, statement=statement.strip())
    margin = statement.removesuffix(statement.lstrip())
    lines[index] = textwrap.indent(dice.choice(["", HARMLESS]) + before + fault, margin)
    data = f"notes, sizes = {{}}, iter([1] * {turn} + [int(rank != {culprit})])\n"
    data += f"delays = iter([0] * {turn} + [rank == {culprit}])\n"
    text = MARK.sub("", "".join(lines)).replace("# HELPERS\n", data)
    marked = {
        key: [number for number, line in enumerate(text.splitlines(), 1) if word in line]
        for key, word in (("cause_lines", "# CAUSE"), ("innocent_lines", "# DECOY"))
    }
    return text, {"ranks": ranks, "launch": "torchrun", "outcome": "hang", "culprits": [culprit], **marked}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    arguments = parser.parse_args()
    dice, cases = random.Random(arguments.seed), []
    programs = sorted((Path(__file__).parent / "pipelines").glob("*.py"))
    arguments.folder.mkdir(parents=True)
    for number in range(arguments.count):
        program = programs[number % len(programs)]
        text, case = plant(program.read_text(), dice)
        cases.append({"name": f"{number:02}_{program.stem}", **case})
        (arguments.folder / f"{cases[-1]['name']}.py").write_text(text)
    (arguments.folder / "cases.json").write_text(json.dumps(cases, indent=1))


if __name__ == "__main__":
    main()
