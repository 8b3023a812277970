package dns

import (
	"maps"
	"time"

	"github.com/sluice-proxy/sluice/internal/dnscache"
)

// fakeKernel answers new flows from what it is given, as eBPF does.
type fakeKernel struct {
	leases  map[dnscache.Asker]dnscache.Lease
	answers map[keyOfAsker]*dnscache.Answer
	hits    int
}

type keyOfAsker struct {
	token dnscache.Token
	key   dnscache.Key
}

func newFakeKernel() *fakeKernel {
	return &fakeKernel{leases: map[dnscache.Asker]dnscache.Lease{}, answers: map[keyOfAsker]*dnscache.Answer{}}
}

func (k *fakeKernel) answer(asker dnscache.Asker, query []byte, now time.Time) []byte {
	lease := k.leases[asker]
	answer := k.answers[keyOfAsker{lease.Token, dnscache.Key(dnscache.AppendKey(nil, query))}]
	if answer == nil || !now.Before(lease.Until) || !now.Before(answer.Expires()) {
		return nil
	}
	k.hits++
	return answer.AppendReply(nil, query, now)
}

func (k *fakeKernel) PutLease(asker dnscache.Asker, lease dnscache.Lease) error {
	k.leases[asker] = lease
	return nil
}

func (k *fakeKernel) DeleteLease(asker dnscache.Asker) error {
	delete(k.leases, asker)
	return nil
}

func (k *fakeKernel) PutAnswer(token dnscache.Token, answer *dnscache.Answer) error {
	const mostBytes = 240
	if len(answer.Records) > mostBytes {
		return dnscache.ErrTooLarge
	}
	k.answers[keyOfAsker{token, answer.Key}] = answer
	return nil
}

func (k *fakeKernel) DeleteAnswer(token dnscache.Token, key dnscache.Key) error {
	delete(k.answers, keyOfAsker{token, key})
	return nil
}

func (k *fakeKernel) Contents() (map[dnscache.Asker]dnscache.Lease, map[dnscache.Token][]*dnscache.Answer, error) {
	answers := map[dnscache.Token][]*dnscache.Answer{}
	for key, answer := range k.answers {
		answers[key.token] = append(answers[key.token], answer)
	}
	return maps.Clone(k.leases), answers, nil
}
