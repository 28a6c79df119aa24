"""What a product is, as data: its problem, groups, schedule and device."""
