site_name: pipehelper
site_description: Pipeline parallelism in one process, for unmodified PyTorch models
theme:
  name: material
  font: false
nav:
  - index.md
  - parallelize.md
  - training.md
  - long-rows.md
  - check.md
  - state.md
  - batches.md
  - placement.md
  - resume.md
  - hugging-face.md
  - quantised.md
  - offload.md
  - diffusers.md
  - other-tools.md
  - architectures.md
  - pipeline-helper.md
  - schedules.md
  - traffic.md
  - performance.md
  - several-machines.md
  - guarantees.md
  - migration.md
  - architecture.md
  - api.md
  - contributing.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            separate_signature: true
