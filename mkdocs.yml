site_name: fastdg
site_dir: build/site
theme: readthedocs
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/generate.py]
exclude_docs: /generate.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_source: false, docstring_options: {warnings: false}}
markdown_extensions: [tables, pymdownx.superfences]
nav:
  - index.md
  - tutorial.md
  - Training: [data.md, tables.md, backbones.md, methods.md, search.md, comparing.md, export.md, images.md, scale.md, gpu.md]
  - Your own loop: [losses.md, matching.md, mixing.md, training.md, migrating.md]
  - Evidence: [benchmarks.md, accuracy.md]
  - Reference: [cli.md, settings.md, reference.md]
  - Developers: [development.md, kernels.md]
