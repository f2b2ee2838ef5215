"""Black boxes: workers, faults and journals."""
