site_name: dualadam
use_directory_urls: false # so that the site can be read from disk
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
markdown_extensions: [pycon, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { ignore_init_summary: true, warnings: false }
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - The stock result, sooner: [run.md, trial.md, review.md, lazify.md, recording.md, keras.md, ledger.md, why-not-lazy.md, proof.md]
  - Plain lazy steps: [pytorch.md, migrating.md, bags.md, rows.md, own-rule.md]
  - Larger jobs: [gpu.md, memory.md, distributed.md, sharding.md]
  - Background: [catch-up.md, mathematics.md, benchmarks.md, architecture.md]
  - Reference: [options.md, parity.md, formats.md, api/torch.md, api/keras.md, api/rules.md, api/parity.md]
