"""What a widget shows: the workload, its inputs, and the settings that results depend on."""
