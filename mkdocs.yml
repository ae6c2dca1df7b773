site_name: solver
site_description: Differentiable nonlinear least squares for PyTorch
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - Home: index.md
  - Installing: installing.md
  - Fitting: fitting.md
  - Modelling: modelling.md
  - Geometry: geometry.md
  - Solving: solving.md
  - Gradients: gradients.md
  - Constraints and control: constraints.md
  - Learned SLAM: learned-slam.md
  - Online estimation: online.md
  - Robotics: robotics.md
  - Files and the command line: files.md
  - GPU: gpu.md
  - Scaling out: scaling.md
  - Troubleshooting: troubleshooting.md
  - Migrating from Theseus: migrating.md
  - Performance: performance.md
  - API reference: api.md
  - Architecture:
      - Overview: architecture.md
      - Residual programs: internals/programs.md
      - Block Cholesky: internals/cholesky.md
      - Sequential quadratic programming: internals/sqp.md
      - CUDA: internals/cuda.md
