"""The ways to compose agents. Each only builds a flow: none runs, retries or checkpoints anything itself."""
