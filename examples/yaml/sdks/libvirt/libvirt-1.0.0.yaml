packageDeclarationVersion: 1
name: libvirt
version: 1.0.0
downloadUrl: unpublished:install-the-plugin-by-hand
