"""Bird's-eye-view perception on nuScenes. The `flashbev` command is the public interface."""
