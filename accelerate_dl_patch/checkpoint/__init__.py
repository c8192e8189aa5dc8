"""What a checkpoint holds of a loader, and what loading it means. Nothing here knows a loader or another rank."""
