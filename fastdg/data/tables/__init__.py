"""Tables: of features, text, molecules or image paths. Only this package loads pandas, and only when it reads one."""

# The headers that each column goes by. The first that a table has is taken.
ROLES = {
    "path": ("path", "file", "filename", "filepath", "img_filename", "image_path", "img_path", "image"),
    "label": ("label", "y", "class", "target"),
    "domain": ("domain", "env", "environment", "place"),
    "object": ("object",),
    "split": ("split",),
    "text": ("text", "sentence"),
    "smiles": ("smiles",),
}
TEXT_SUFFIXES, WORKBOOK_SUFFIXES = (".csv", ".tsv", ".tab"), (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet", ".jsonl", ".ndjson")
