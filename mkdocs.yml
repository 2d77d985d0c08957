site_name: pipehelper
site_description: Pipeline parallelism in one process, for unmodified PyTorch models
theme:
  name: material
  font: false
nav:
  - index.md
  - Tasks:
      - fine-tune.md
      - large-models.md
      - long-rows.md
      - diffusers.md
      - own-model.md
  - why-not-faster.md
  - Reference:
      - parallelize: parallelize.md
      - forward_backward: training.md
      - hugging-face.md
      - check.md
      - batches.md
      - state.md
      - placement.md
      - offload.md
      - resume.md
      - schedules.md
      - traffic.md
      - several-machines.md
      - pipeline-helper.md
      - architectures.md
      - guarantees.md
      - performance.md
      - migration.md
      - api.md
  - Development:
      - architecture.md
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
