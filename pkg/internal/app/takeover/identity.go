package takeover

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// instancesFile has a line for each named instance: its rank and its name.
	instancesFile = "instances"
	// maxInstances is how many are remembered. Only a few exist at any time.
	maxInstances = 256
)

// identity is what a daemon writes into the owner's lock file.
type identity struct {
	Instance string `json:"instance,omitempty"`
	// Rank orders instances by their first start.
	Rank      uint64 `json:"rank"`
	Namespace uint64 `json:"networkNamespace"`
	BPFFS     uint64 `json:"bpffsDevice"`
}

func identify(options Options) (identity, error) {
	var namespace, bpffs unix.Stat_t
	if err := unix.Stat("/proc/thread-self/ns/net", &namespace); err != nil {
		return identity{}, fmt.Errorf("identify the network namespace: %w", err)
	}
	if err := unix.Stat(options.BPFFS, &bpffs); err != nil {
		return identity{}, fmt.Errorf("inspect %s: %w", options.BPFFS, err)
	}
	rank, err := register(filepath.Join(options.StateDir, instancesFile), options.Instance)
	if err != nil {
		return identity{}, fmt.Errorf("record this instance: %w", err)
	}
	return identity{Instance: options.Instance, Rank: rank, Namespace: namespace.Ino, BPFFS: bpffs.Dev}, nil
}

// register returns the rank that the instance has, or else the next one.
func register(path, instance string) (uint64, error) {
	text, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return 0, err
	}
	name := strconv.Quote(instance)
	var last uint64
	var kept []string
	for line := range strings.Lines(string(text)) {
		number, known, _ := strings.Cut(strings.TrimSpace(line), " ")
		rank, err := strconv.ParseUint(number, 10, 64)
		switch {
		case err != nil:
			continue
		case known == name && instance != "":
			return rank, nil
		case known != `""`:
			kept = append(kept, number+" "+known+"\n")
		}
		last = max(last, rank)
	}
	kept = append(kept, fmt.Sprintf("%d %s\n", last+1, name))
	kept = slices.Delete(kept, 0, max(len(kept)-maxInstances, 0))
	if err := os.WriteFile(path+".new", []byte(strings.Join(kept, "")), 0o600); err != nil {
		return 0, err
	}
	return last + 1, os.Rename(path+".new", path)
}

func (i identity) mayReplace(owner identity, stateDir string) error {
	switch {
	case i.Namespace != owner.Namespace:
		return fmt.Errorf("a daemon in another network namespace uses %s (give each its own --state-dir)", stateDir)
	case i.BPFFS != owner.BPFFS:
		return errors.New("the running daemon pins its state on another BPF file system (use the same --bpffs, or " +
			"stop it and run `sluice cleanup`)")
	case i.Rank < owner.Rank:
		return ErrReplaced
	}
	return nil
}

func writeOwner(lock *os.File, self identity) error {
	err := lock.Truncate(0)
	if err == nil {
		err = json.NewEncoder(lock).Encode(self)
	}
	if err != nil {
		return fmt.Errorf("record the owner: %w", err)
	}
	return nil
}

func readOwner(path string) (owner identity, err error) {
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &owner)
	}
	if err != nil {
		return owner, fmt.Errorf("read who holds %s: %w", path, err)
	}
	return owner, nil
}
