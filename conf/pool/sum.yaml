# Another name for add.
name: add
