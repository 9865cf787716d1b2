"""nuPlan's logs and maps, read without nuplan-devkit."""
