"""IREE: MLIR to a module for its runtime, on the CPU or on Vulkan."""
