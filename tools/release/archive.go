package main

import (
	"archive/tar"
	"errors"
	"os"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
)

// writeArchive saves the image as a tar file of an OCI layout. A failure leaves an earlier file at path as it was.
func writeArchive(path string, tag name.Tag, index v1.ImageIndex) error {
	work, err := os.MkdirTemp(filepath.Dir(path), ".image")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }()

	dir, err := layout.Write(filepath.Join(work, "layout"), empty.Index)
	if err != nil {
		return err
	}
	err = dir.AppendIndex(index, layout.WithAnnotations(map[string]string{
		"io.containerd.image.name":          tag.String(),
		"org.opencontainers.image.ref.name": tag.TagStr(),
	}))
	if err != nil {
		return err
	}

	file, err := os.Create(filepath.Join(work, "archive"))
	if err != nil {
		return err
	}
	archive := tar.NewWriter(file)
	if err := errors.Join(archive.AddFS(os.DirFS(string(dir))), archive.Close(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}
