"""Markdown tables."""


def table(title, rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(str, row.values()) for row in rows)]
    print(f"\n## {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)
