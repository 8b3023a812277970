package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"io"
	"log"
	"maps"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// program writes the smallest ELF file that has this machine and one segment of this type.
func program(t *testing.T, machine elf.Machine, segment elf.ProgType) string {
	t.Helper()
	header := elf.Header64{Machine: uint16(machine), Version: 1, Phoff: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	var file bytes.Buffer
	check(t, binary.Write(&file, binary.LittleEndian, header))
	check(t, binary.Write(&file, binary.LittleEndian, elf.Prog64{Type: uint32(segment)}))
	path := filepath.Join(t.TempDir(), "sluice")
	check(t, os.WriteFile(path, file.Bytes(), 0o600))
	return path
}

// files maps each file of an image to its content, and each link to its target.
func files(t *testing.T, image v1.Image) map[string]string {
	t.Helper()
	found := map[string]string{}
	archive := tar.NewReader(mutate.Extract(image))
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return found
		}
		check(t, err)
		content, err := io.ReadAll(archive)
		check(t, err)
		if header.Typeflag != tar.TypeDir {
			found[header.Name] = header.Linkname + string(content)
		}
	}
}

func TestPushedImageServesEachPlatformItsBinary(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	tag, err := name.NewTag(server.Listener.Addr().String() + "/sluice:v1")
	check(t, err)
	binaries := map[string]string{
		"amd64": program(t, elf.EM_X86_64, elf.PT_LOAD),
		"arm64": program(t, elf.EM_AARCH64, elf.PT_LOAD),
	}

	check(t, run(t.Context(), []string{"-name", tag.String(), "-push", binaries["amd64"], binaries["arm64"]}))

	for arch, path := range binaries {
		image, err := remote.Image(tag, remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch}))
		check(t, err)
		check(t, validate.Image(image))
		content, err := os.ReadFile(path)
		check(t, err)
		want := map[string]string{"usr/local/bin/sluice": string(content), "usr/local/bin/kube-proxy": "sluice"}
		if got := files(t, image); !maps.Equal(got, want) {
			t.Errorf("%s image holds %q, want %q", arch, got, want)
		}
	}
}

func TestBadInputIsNamedAndKeepsTheLastArchive(t *testing.T) {
	good := program(t, elf.EM_X86_64, elf.PT_LOAD)
	archive := filepath.Join(t.TempDir(), "image.tar")
	check(t, run(t.Context(), []string{"-output", archive, good}))
	before, err := os.ReadFile(archive)
	check(t, err)

	for want, args := range map[string][]string{
		"no binary given":              {},
		"not a Linux program":          {"go.mod"},
		"CGO_ENABLED=0":                {program(t, elf.EM_X86_64, elf.PT_INTERP)},
		"built for EM_RISCV":           {program(t, elf.EM_RISCV, elf.PT_LOAD)},
		"both for amd64":               {good, good},
		"want REGISTRY/REPOSITORY:TAG": {"-name", "sluice:v1", good},
		"holds no registry":            {"-push", good},
	} {
		err := run(t.Context(), append([]string{"-output", archive}, args...))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got error %v, want one with %q", args, err, want)
		}
	}

	after, err := os.ReadFile(archive)
	check(t, err)
	if !bytes.Equal(before, after) {
		t.Error("a failed run changed the archive")
	}
}
