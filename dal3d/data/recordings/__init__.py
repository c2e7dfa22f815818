"""ROS recordings: point clouds, poses and camera images, read by index."""
