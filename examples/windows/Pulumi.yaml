name: windows
description: A VM on which to install Windows 11
runtime: nodejs
