# Where the suite looks for its images. They are made by images.sh, and nothing is pulled.
promoterE2eRegistry: localhost
buildImageRegistry: localhost
gcRegistry: localhost
