name: Wrong verdict, bad fix or crash
description: The analyzer or the recorder did something other than what you expected.
body:
  - type: markdown
    attributes:
      value: |
        Please attach a capture. GitHub refuses `.ingcap` files, so run

            ingero-analyze share job.ingcap

        on your capture or PyTorch snapshot. It writes `shared.ingcap.gz`, at most 25 MB, without
        host names, user names, command arguments or folder names, and lists what remains.
  - type: textarea
    id: expected
    attributes:
      label: What happened, and what did you expect?
    validations:
      required: true
  - type: textarea
    id: summary
    attributes:
      label: Summary and capture
      description: Paste the Markdown that `share` printed, and drop `shared.ingcap.gz` here.
  - type: textarea
    id: versions
    attributes:
      label: Versions
      description: >-
        The output of `ingero-analyze --version`. If recording failed, add that of
        `ingero-record check`, and look it over for names first.
      render: text
