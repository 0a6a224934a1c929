defaults:
  - common
  - _self_

command: ui
port: null  # null: 5000, or any free port if that is taken
