package hostnet

import (
	"errors"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAWatchThatCannotStartSaysSoAndCanBeTriedAgain(t *testing.T) {
	r := newRig(t)
	h := r.attach()
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	err := r.node.Do(func() error {
		// Without descriptors, there is no socket to subscribe with.
		if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}); err != nil {
			return err
		}
		err := h.Run(t.Context(), func() { t.Error("it claims to be watching") })
		return errors.Join(err, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	})
	if !errors.Is(err, unix.EMFILE) {
		t.Fatalf("got %v, want EMFILE", err)
	}

	r.node.ip("link add missed0 up type veth peer name eth1 netns " + r.router.Path())
	r.run(h)
	eventually(t, "the link that came meanwhile", func() bool {
		return slices.ContainsFunc(h.Status().State.Links, func(link Link) bool { return link.Name == "missed0" })
	})
}
