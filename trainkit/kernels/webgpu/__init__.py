"""A torch device on WebGPU, which reaches any vendor's GPU through Vulkan, Metal or Direct3D."""
