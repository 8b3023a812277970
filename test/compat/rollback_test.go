package compat

import (
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

// A rollback may end connections. But nothing that today's daemon leaves behind may get in the release's way.
func TestTheReleaseServesAfterARollback(t *testing.T) {
	t.Parallel()
	for _, how := range []succession{byTakeover, afterSIGTERM, afterSIGKILL} {
		for history, upgraded := range map[string]bool{"a new node": false, "an upgraded node": true} {
			t.Run(fmt.Sprintf("%s on %s", how, history), func(t *testing.T) {
				t.Parallel()
				rollBack(t, how, upgraded)
			})
		}
	}
}

func rollBack(t *testing.T, how succession, upgraded bool) {
	s := newSite(t)
	web, doomed := s.addPair(t, "web"), s.addPair(t, "doomed")
	// The connections to localhost NodePorts stay open, and SIGTERM would wait for them.
	hasty := "--shutdown-grace-period=100ms"
	var daemon *lab.Sluice
	var flows []flow
	if upgraded {
		daemon = released.start(t, s.Node1)
		flows = open(t, web.paths)
		daemon = byTakeover.replace(t, daemon, today, hasty)
	} else {
		daemon = today.start(t, s.Node1, hasty)
	}
	flows = append(flows, open(t, web.paths)...)
	open(t, doomed.paths)

	how.replace(t, daemon, released)
	s.expectServed(t, web, s.first)
	s.expectServed(t, doomed, s.first)
	s.expectRelayed(t, web.paths)

	s.replaceEndpoints(t, web, flows)
	s.expectServed(t, web, s.replacements)

	for _, service := range doomed.services {
		s.Delete(t, service)
	}
	lab.Eventually(t, "the deleted Services to stop answering", func() error { return unanswered(doomed.paths) })
	s.expectServed(t, web, s.replacements)
}

// expectServed fails t unless each new flow reaches one of the servers, from the source that kube-proxy would give it.
func (s *site) expectServed(t *testing.T, p pair, servers []*lab.Server) {
	t.Helper()
	for _, path := range p.paths {
		for range 3 {
			reply, err := path.from.Probe(path.protocol, path.to, lab.Patience)
			if err := answeredBy(servers, reply, err); err != nil {
				t.Fatalf("%s: %v", path, err)
			}
			source := reply.Source.Addr()
			right := s.Node1.Owns(source)
			if path.from == s.client.Host {
				right = source == s.client.IP(lab.FamilyOf(source))
			}
			if !right {
				t.Errorf("%s came to %s from %s", path, reply.Server, source)
			}
		}
	}
}

// unanswered tries all the paths at once, since silence takes time, and returns an error for each that is answered.
func unanswered(paths []path) error {
	errs := make([]error, len(paths))
	var probing sync.WaitGroup
	for i, p := range paths {
		probing.Go(func() {
			reply, err := p.from.Probe(p.protocol, p.to, lab.Brief)
			if err == nil {
				errs[i] = fmt.Errorf("%s answered %s", reply.Server, p)
			}
		})
	}
	probing.Wait()
	return errors.Join(errs...)
}
