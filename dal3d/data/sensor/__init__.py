"""The description of a LiDAR, and its estimation from scans."""
