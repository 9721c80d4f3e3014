"""Why a program is slow, and what to change.

    following.py   marks what the real run does           steps.py        finds a typical step in the marks
    operations.py  gives each captured operation a time   limits.py       says how much less it could take
    rules/         find causes, as typed records          words.py        writes their sentences
    changes.py     makes a change to a captured graph     trials.py       measures it

`adviser.py` puts these together, and files the result in the report as its `profile`.
"""
