"""Manifests for the Kubeflow MPI operator. Needs no TensorFlow."""

from tfbert.kubernetes.mpijob import MOUNT, mpijob
from tfbert.kubernetes.settings import ClusterSettings, name_for
from tfbert.kubernetes.writing import to_yaml

__all__ = ["MOUNT", "ClusterSettings", "mpijob", "name_for", "to_yaml"]
