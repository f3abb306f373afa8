"""`kg.explain`: one page that shows how a kernel was made, and how it will run."""
