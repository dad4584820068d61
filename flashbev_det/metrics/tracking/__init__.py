"""The nuScenes tracking scores, as the devkit computes them with motmetrics 1.4."""
