# Build with scripts/docs. Paths in the nav are relative to the repository's root, and may be
# globs: see scripts/docs_hooks.py.
site_name: dlrt
site_description: A training runtime for PyTorch that resumes bit for bit after any interruption
site_dir: build/site
use_directory_urls: false # So that the site can be read straight from the disk.
hooks: [scripts/docs_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, cpp/include, python/dlrt]

validation:
  nav:
    omitted_files: warn
    not_found: warn
    absolute_links: warn
  links:
    not_found: warn
    anchors: warn
    absolute_links: warn
    unrecognized_links: warn

theme:
  name: material
  font: false # Loads no fonts from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # Reads the source, and never imports it.
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_", "^__(getitem|iter|len)__$"]
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

nav:
  - Start here:
      - Overview: README.md
      - docs/install.md
      - docs/concepts.md
      - docs/guide.md
      - docs/limits.md
  - How-to:
      - docs/recipes.md
      - docs/importing.md
      - docs/mirror.md
      - docs/ranks.md
      - docs/elastic.md
      - docs/gpu.md
      - docs/trainers.md
      - docs/native.md
      - docs/tuning.md
      - docs/meter.md
      - docs/drill.md
      - docs/restarting.md
      - docs/clusters.md
      - docs/host.md
      - docs/instances.md
      - docs/aws.md
      - docs/troubleshooting.md
  - Reference:
      - docs/checkpoints.md
      - docs/state.md
      - docs/single-checkpoints.md
      - docs/spot.md
      - docs/mixed-precision.md
      - docs/loader.md
      - docs/sources.md
      - docs/transforms.md
      - docs/streaming.md
      - docs/init.md
      - docs/commands.md
      - Python API:
          - Modules: docs/python-api.md
          - python/dlrt/__init__.py
          - python/dlrt/[a-z]*.py
      - C++ API:
          - Headers: docs/cpp-api.md
          - cpp/include/dlrt/*.h
      - docs/performance.md
      - CHANGELOG.md
  - Internals:
      - docs/resume-points.md
      - docs/coordination.md
      - docs/aws-workers.md
      - docs/format.md
      - CONTRIBUTING.md
