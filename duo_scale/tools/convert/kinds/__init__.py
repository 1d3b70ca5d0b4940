"""The kinds of export. Each says which files hold the network, and how a model card tells of loading it."""
