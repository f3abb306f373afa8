# `make docs` builds this into build/manual.
site_name: kernelgen
site_description: Tensor expressions and schedules, compiled to fast kernels
docs_dir: ..
site_dir: ../../build/manual
exclude_docs: /mkdocs/
# So that the built pages can be opened from disk.
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # The pages load nothing from elsewhere.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [manual.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [generated_pages.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            extensions: [live_objects.py]
            docstring_style: null
            filters: ["!^_", "^__call__$", "^__getitem__$"]
            heading_level: 1
            inherited_members: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
            show_symbol_type_toc: true
            separate_signature: true
            show_signature_annotations: true

# generated_pages.py makes index.md from the README, and adds the API reference and the examples.
nav:
  - Overview: index.md
  - Learning:
      - first-kernel.md
      - matmul.md
      - from-numpy.md
      - from-tvm.md
  - Guides:
      - jit.md
      - gradients.md
      - interop.md
      - models.md
      - onnx.md
      - offload.md
      - auto-schedule.md
      - tuning.md
      - gpus.md
      - instructions.md
      - imperative.md
      - deployment.md
      - explain.md
      - simulator.md
      - verification.md
  - Reference:
      - operators.md
      - Definitions and semantics: language.md
      - schedules.md
      - primitives.md
      - Targets and limits: targets.md
      - runtime.md
      - vulkan-and-opengl.md
      - rocm-and-metal.md
      - command-line.md
      - benchmarks.md
  - Internals:
      - architecture.md
      - driver-faults.md
      - contributing.md
      - backends.md
      - testing.md
