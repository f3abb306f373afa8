"""What the Vulkan and OpenGL back ends share."""
