package source

import (
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

func TestTheConditionFollowsTheWatches(t *testing.T) {
	var (
		forbidden = apierrors.NewForbidden(schema.GroupResource{}, "", errors.New("no role"))
		absent    = apierrors.NewNotFound(schema.GroupResource{}, "")
		down      = errors.New("connection refused")
	)
	list := func(p *progress, resources ...Resource) {
		for _, resource := range resources {
			p.listed(resource, func(*Changes) {})
		}
	}
	refuse := func(times int) func(*progress) {
		return func(p *progress) {
			list(p, Pods, ServiceCIDRs)
			for range times {
				p.failed(Pods, forbidden)
			}
		}
	}
	for name, c := range map[string]struct {
		// then follows the lists of Services, slices and the Node.
		then func(*progress)
		want string
	}{
		"all are listed": {refuse(0), "listed, unread [], forbidden [], 0 errors"},
		"the pods are late": {
			func(p *progress) { list(p, ServiceCIDRs) }, "waiting, unread [pods], forbidden [], 0 errors",
		},
		"an old server has no ServiceCIDR": {
			func(p *progress) { list(p, Pods); p.failed(ServiceCIDRs, absent) },
			"listed, unread [], forbidden [], 0 errors",
		},
		"a missing grant holds nothing up": {
			func(p *progress) { list(p, ServiceCIDRs); p.failed(Pods, forbidden) },
			"listed, unread [pods], forbidden [pods], 0 errors",
		},
		"a starting server refuses": {refuse(refusalsToLose - 1), "listed, unread [], forbidden [], 1 errors"},
		"a grant is lost":           {refuse(refusalsToLose), "listed, unread [pods], forbidden [pods], 0 errors"},
		"a list alone does not restore it": {
			func(p *progress) { refuse(refusalsToLose)(p); list(p, Pods) },
			"listed, unread [pods], forbidden [pods], 0 errors",
		},
		"a watch does": {
			func(p *progress) { refuse(refusalsToLose)(p); p.watching(Pods) },
			"listed, unread [], forbidden [], 0 errors",
		},
		"an outage keeps the state": {
			func(p *progress) { refuse(0)(p); p.failed(Services, down) }, "listed, unread [], forbidden [], 1 errors",
		},
	} {
		inbox := NewInbox(func() {})
		p := newProgress(inbox, slog.New(slog.DiscardHandler))
		list(p, Services, Slices, Nodes)
		c.then(p)
		p.stop()
		got := inbox.Take().Condition
		state := map[bool]string{true: "listed", false: "waiting"}[got.Listed]
		if text := fmt.Sprintf("%s, unread %v, forbidden %v, %d errors", state, got.Unread, got.Forbidden,
			len(got.Errors)); text != c.want {
			t.Errorf("%s: got %q, want %q", name, text, c.want)
		}
	}
}

func TestASlowNodeListDelaysServicesOnlyForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inbox := NewInbox(func() {})
		p := newProgress(inbox, slog.New(slog.DiscardHandler))
		p.listed(Services, func(*Changes) {})
		time.Sleep(time.Hour)
		p.listed(Slices, func(*Changes) {})
		for _, want := range []bool{false, true} {
			time.Sleep(otherKindsTimeout * 3 / 4)
			if got := inbox.Take().Condition.Listed; got != want {
				t.Errorf("Listed is %t", got)
			}
		}
	})
}
