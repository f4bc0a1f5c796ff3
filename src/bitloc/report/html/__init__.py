"""`report.html`: one page, with all that it needs inside it, for a run or a site."""
