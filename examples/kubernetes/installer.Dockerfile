# The image that install.yaml runs on each node: a shell, and the package's files.
#
#   dpkg-deb -x build/rdmashim_*.deb build/package-files
#   docker build -f examples/kubernetes/installer.Dockerfile -t rdmashim-installer build/package-files
FROM busybox
COPY . /package
