"""What is stored: identities, sealed files, manifests. docs/format.md specifies it."""
