"""A torch model's compiled `copy`: its recording → `lowering` → `graph` → `kinks` → `derivatives` → `scheduling`."""
