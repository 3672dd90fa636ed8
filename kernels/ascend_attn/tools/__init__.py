"""The command line, the offline Ascend toolchain and the emulator. No op needs them to run."""
