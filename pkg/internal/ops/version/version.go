// Package version says which build of sluice is running.
package version

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
)

// A release build sets these with the linker's -X flag. Any other build takes
// them from what the Go toolchain recorded.
var version, commit string

// Info describes a build.
type Info struct {
	Version string `json:"version"`
	// Commit ends in "-dirty" when the checkout had changes.
	Commit   string `json:"commit"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

// Get describes the running build.
func Get() Info {
	var recorded Info
	if build, ok := debug.ReadBuildInfo(); ok {
		recorded = fromBuild(build)
	}
	return Info{
		Version:  cmp.Or(version, recorded.Version, "devel"),
		Commit:   cmp.Or(commit, recorded.Commit, "unknown"),
		Go:       runtime.Version(),
		Platform: runtime.GOOS + "/" + runtime.GOARCH,
	}
}

func fromBuild(build *debug.BuildInfo) Info {
	var info Info
	if build.Main.Version != "(devel)" {
		info.Version = build.Main.Version
	}
	dirty := false
	for _, setting := range build.Settings {
		switch setting.Key {
		case "vcs.revision":
			info.Commit = setting.Value
		case "vcs.modified":
			dirty = setting.Value == "true"
		}
	}
	if dirty {
		info.Commit += "-dirty"
	}
	return info
}

// Kubernetes returns the release whose client libraries the build has. Their v0.N.M belongs to Kubernetes 1.N.M.
func Kubernetes() (major, minor, patch string) {
	build, ok := debug.ReadBuildInfo()
	if !ok {
		return "0", "0", "0"
	}
	for _, module := range build.Deps {
		if module.Path == "k8s.io/client-go" {
			minor, patch, _ = strings.Cut(strings.TrimPrefix(module.Version, "v0."), ".")
			return "1", minor, patch
		}
	}
	return "0", "0", "0"
}

func (i Info) String() string {
	return fmt.Sprintf("sluice %s (commit %s, %s, %s)", i.Version, i.Commit, i.Go, i.Platform)
}

// UserAgent names the build to the API server.
func (i Info) UserAgent() string { return fmt.Sprintf("sluice/%s (%s)", i.Version, i.Platform) }
