site_name: anyquant
site_description: One quantization library for every array library
use_directory_urls: false  # so that site/index.html works without a server

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

nav:
  - Home: index.md
  - Arrays:
      - schemes.md
      - block-formats.md
      - Observers and FP8: calibration.md
      - search.md
      - backends.md
      - jax.md
  - Models:
      - checkpoints.md
      - methods.md
      - limits.md
      - verifying.md
      - loading.md
      - converting.md
      - gguf.md
      - mlx.md
      - onnx.md
      - models.md
      - training.md
  - Reference:
      - API: api/anyquant.md
      - migrating.md
      - files.md
      - performance.md
  - Plugins:
      - plugins.md
      - hooks.md
      - anyquant.extend: api/extend.md
      - anyquant.testing: api/testing.md
      - anyquant_backends.toolkit: api/toolkit.md
      - anyquant_plugins.models.torch_toolkit: api/torch_toolkit.md
  - Development:
      - architecture.md
      - contributing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core, backends, plugins]
          options:
            docstring_section_style: list
            extensions: [scripts/stub_exports.py]
            preload_modules: [anyquant_plugins]
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
