apiVersion: v2
name: coteach3d
description: 3D object detection in point clouds that keeps learning new classes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
