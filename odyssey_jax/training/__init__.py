"""The world as an environment for reinforcement learning."""
