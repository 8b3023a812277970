package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// stamp says which source an image was built from. Equal stamps and binaries give equal digests.
type stamp struct {
	version, commit string
	created         time.Time
}

// buildIndex makes one image for each binary.
func buildIndex(s stamp, paths []string) (v1.ImageIndex, error) {
	var index v1.ImageIndex = empty.Index
	seen := map[string]string{}
	for _, path := range paths {
		binary, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		arch, err := architecture(binary)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		if other, taken := seen[arch]; taken {
			return nil, fmt.Errorf("%s and %s are both for %s", other, path, arch)
		}
		seen[arch] = path

		image, err := buildImage(s, arch, binary)
		if err != nil {
			return nil, fmt.Errorf("pack %s: %w", path, err)
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{
			Add:        image,
			Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: arch}},
		})
	}
	return index, nil
}

// architecture reads the platform from the binary itself, so that no image can claim the wrong one.
func architecture(binary []byte) (string, error) {
	file, err := elf.NewFile(bytes.NewReader(binary))
	if err != nil {
		return "", fmt.Errorf("not a Linux program: %w", err)
	}
	for _, segment := range file.Progs {
		if segment.Type == elf.PT_INTERP {
			return "", errors.New("needs shared libraries, and the image has none (build with CGO_ENABLED=0)")
		}
	}
	arch, known := map[elf.Machine]string{elf.EM_X86_64: "amd64", elf.EM_AARCH64: "arm64"}[file.Machine]
	if !known {
		return "", fmt.Errorf("built for %s: want amd64 or arm64", file.Machine)
	}
	return arch, nil
}

func buildImage(s stamp, arch string, binary []byte) (v1.Image, error) {
	files, err := rootFilesystem(binary, s.created)
	if err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files)), nil }
	layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	base, err = mutate.ConfigFile(base, &v1.ConfigFile{
		OS:           "linux",
		Architecture: arch,
		Created:      v1.Time{Time: s.created},
		RootFS:       v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{"/usr/local/bin/sluice"},
			Cmd:        []string{"run"},
			Env:        []string{"PATH=/usr/local/bin"},
			Labels: map[string]string{
				"org.opencontainers.image.title":    "sluice",
				"org.opencontainers.image.version":  s.version,
				"org.opencontainers.image.revision": s.commit,
			},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}

// rootFilesystem returns a tar file of the binary, also under the path at which kube-proxy's DaemonSets start theirs.
func rootFilesystem(binary []byte, modified time.Time) ([]byte, error) {
	var buffer bytes.Buffer
	archive := tar.NewWriter(&buffer)
	for _, header := range []*tar.Header{
		{Typeflag: tar.TypeDir, Name: "usr/"},
		{Typeflag: tar.TypeDir, Name: "usr/local/"},
		{Typeflag: tar.TypeDir, Name: "usr/local/bin/"},
		{Typeflag: tar.TypeSymlink, Name: "usr/local/bin/kube-proxy", Linkname: "sluice"},
		{Typeflag: tar.TypeReg, Name: "usr/local/bin/sluice", Size: int64(len(binary))},
	} {
		header.Mode, header.ModTime = 0o755, modified
		if err := archive.WriteHeader(header); err != nil {
			return nil, err
		}
	}
	if _, err := archive.Write(binary); err != nil {
		return nil, err
	}
	if err := archive.Close(); err != nil {
		return nil, err
	}
	return buffer.Bytes(), nil
}
